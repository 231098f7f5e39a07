#!/usr/bin/env bash
# Builds localhost/stillhouse-<job>:<version>. BUILD_FLAGS go to every build.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

shared=localhost/stillhouse-base:$VERSION
"$BUILDER" build ${BUILD_FLAGS:-} ${BASE:+--build-arg "BASE=$BASE"} -f images/base.Dockerfile -t "$shared" .
for job in $JOBS; do
  "$BUILDER" build ${BUILD_FLAGS:-} --build-arg "SHARED=$shared" -f "images/$job.Dockerfile" \
    -t "localhost/stillhouse-$job:$VERSION" images
done
