package adminapi

import (
	"crypto/sha256"
	"fmt"
)

// A scraper that may see the names of claims shows the token in this Secret of the chart's.
const (
	MetricsSecret = "hawser-metrics"
	// MetricsTokenHeader stands in for Authorization, which the API server's proxy does not pass on.
	MetricsTokenHeader = "Hawser-Token"
)

// VolumeLabel stands for a volume in the metrics, which anyone may read. It shows neither the id nor the claim.
func VolumeLabel(id string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(id))) }
