#!/usr/bin/env bash
# Publishes the images under REGISTRY, and then pins their digests in PINS. PUSH_FLAGS go to every push.
set -euo pipefail
. "$(dirname "$0")/settings.sh"
: "${REGISTRY:?Name the registry: make push REGISTRY=registry.example.com/team}"

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
for job in $JOBS; do
  repository=$REGISTRY/stillhouse-$job
  "$BUILDER" tag "localhost/stillhouse-$job:$VERSION" "$repository:$VERSION"
  if [ "$BUILDER" = docker ]; then
    docker push ${PUSH_FLAGS:-} "$repository:$VERSION" | tee "$scratch/digest"
  else
    "$BUILDER" push ${PUSH_FLAGS:-} --digestfile "$scratch/digest" "$repository:$VERSION"
  fi
  digest=$(grep -o 'sha256:[0-9a-f]\{64\}' "$scratch/digest" | tail -1)
  echo "$job=$repository@$digest" >>"$scratch/pins"
done
tee "${PINS:-k8s/images.env}" <"$scratch/pins"
