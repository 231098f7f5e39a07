ARG SHARED
FROM ${SHARED}
ENTRYPOINT ["stillhouse", "train"]
CMD ["/recipe/recipe.yaml"]
