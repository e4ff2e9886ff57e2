#!/usr/bin/env bash
# Packs a release archive and its checksum into the folder given, or target/dist, and prints the archive's path.
#
# The binary is built first, unless OMNI_LAUNCH names one. The same binary always gives the same archive.
set -euo pipefail
if [[ $# -gt 1 || ${1:-} == -* ]]; then
    echo "usage: [OMNI_LAUNCH=BINARY] $0 [FOLDER]" >&2
    exit 1
fi
root=$(realpath "$(dirname "$0")/..")
target=${CARGO_TARGET_DIR:-$root/target}
folder=$(realpath --canonicalize-missing "${1:-$target/dist}")

if [[ -z ${OMNI_LAUNCH:-} ]]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target"
    OMNI_LAUNCH=$target/release/omni-launch
fi
if ! version=$("$(realpath "$OMNI_LAUNCH")" --version) || [[ $version != "omni-launch "* ]]; then
    echo "error: $OMNI_LAUNCH is not an omni-launch that runs here; unset OMNI_LAUNCH to build one" >&2
    exit 1
fi
name=omni-${version#* }-linux-$(uname -m)

draft=$(mktemp -d)
trap 'rm -rf "$draft"' EXIT
install -D --strip "$OMNI_LAUNCH" "$draft/$name/omni-launch"
cp "$root/LICENSE" "$draft/$name"
"$root/deploy/notices.sh" >"$draft/$name/THIRD-PARTY-NOTICES"

mkdir -p "$folder"
cd "$folder"
tar --create --directory "$draft" --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX "$name" |
    gzip --no-name >"$name.tar.gz"
sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$folder/$name.tar.gz"
