ARG SHARED
FROM ${SHARED}
ENTRYPOINT ["stillhouse", "evaluate"]
CMD ["/recipe/recipe.yaml"]
