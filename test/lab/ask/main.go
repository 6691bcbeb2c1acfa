// Command ask lets a script run a program in a lab guest. Its arguments are the agent's address and the command.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

func main() {
	log.SetFlags(0)
	out, err := machine.At(os.Args[1]).Run(os.Args[2:]...)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(out)
}
