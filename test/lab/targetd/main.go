// Command targetd serves the targetd simulator outside a test. Its arguments are the address to listen on,
// and that of the agent in the guest that holds the volumes. "targetd password" prints the password.
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/sim/targetdsim"
)

func main() {
	if os.Args[1] == "password" {
		fmt.Println(targetdsim.Password)
		return
	}
	server, err := targetdsim.New(machine.At(os.Args[2]))
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(http.ListenAndServe(os.Args[1], server))
}
