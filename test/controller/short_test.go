//go:build !long

package controller

const long = false
