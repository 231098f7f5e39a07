ARG SHARED
FROM ${SHARED}
ENTRYPOINT ["stillhouse", "collect"]
CMD ["/recipe/recipe.yaml"]
