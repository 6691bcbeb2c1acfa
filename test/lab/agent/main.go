// Command agent lets the tests act in a lab guest. Its argument is the address to listen on.
package main

import (
	"log"
	"os"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

func main() {
	log.Fatal(machine.Serve(os.Args[1]))
}
