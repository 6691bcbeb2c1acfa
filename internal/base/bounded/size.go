package bounded

import "fmt"

// Size returns a number of bytes in a few characters, such as 1.5Gi.
func Size(bytes int64) string {
	size, unit := float64(bytes)/1024, 0
	for ; size >= 1024; unit++ {
		size /= 1024
	}
	return fmt.Sprintf("%.1f%ci", size, "KMGTPE"[unit])
}
