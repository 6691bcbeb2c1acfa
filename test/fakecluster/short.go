//go:build !long

package fakecluster

const everyCall = false
