#!/bin/bash
# go-licenses.sh DIRECTORY PACKAGE...: copies the licences of Hawser, of Go and of the modules that the packages link.
set -euo pipefail
out=$1
shift

install -Dm644 LICENSE "$out/LICENSE"
{
  echo "go $(go env GOROOT)"
  go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' "$@" | sort -u
} | while read -r module dir; do
  [ -n "$module" ] || continue
  find "$dir/" -maxdepth 1 -type f -iregex '.*/\(licen[cs]e\|copying\|notice\|patents\)[^/]*' \
    -exec install -Dm644 -t "$out/modules/$module" {} +
  [ -d "$out/modules/$module" ] || { echo "$module has no licence file" >&2 && exit 1; }
done
