# Shared by build.sh and push.sh.
cd "$(dirname "$0")/.."
JOBS="collect train evaluate"
VERSION=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
if [ -z "${BUILDER:-}" ]; then
  if docker info >/dev/null 2>&1; then BUILDER=docker; else BUILDER=buildah; fi
fi
command -v "$BUILDER" >/dev/null || { echo "Start docker, or install buildah." >&2; exit 2; }
export BUILDAH_LAYERS=true
