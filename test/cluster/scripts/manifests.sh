#!/bin/bash
# Prints the chart rendered with its default values.
. "$(dirname "$0")/lib.sh"
once install_helm
echo "# Rendered from deploy/helm/hawser by 'make manifests'. Do not edit."
helm template --skip-tests hawser "$REPO/deploy/helm/hawser" --namespace kube-system
