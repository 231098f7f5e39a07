# Retrains when the code, the recipe or the data have changed. docs/retraining.md lists its variables and secrets.
name: Retrain

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: retrain

jobs:
  retrain:
    if: vars.REGISTRY != ''
    runs-on: ${{ vars.RUNNER || 'ubuntu-latest' }}
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      RECIPE: ${{ vars.RECIPE || 'k8s/recipe.yaml' }}
      API: ${{ vars.API || 'pytorchjob' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - uses: docker/login-action@v3
        with:
          registry: ${{ vars.REGISTRY_HOST }}
          username: ${{ secrets.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - run: make install images push
      - uses: azure/k8s-set-context@v4
        with:
          method: kubeconfig
          kubeconfig: ${{ secrets.KUBECONFIG }}
      - run: .venv/bin/stillhouse submit "$RECIPE" --api "$API" --summary "$GITHUB_STEP_SUMMARY"
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          AWS_DEFAULT_REGION: ${{ vars.AWS_DEFAULT_REGION || 'us-east-1' }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
