package harness

import (
	"cmp"
	"flag"
)

var (
	seed  = flag.Uint64("storm.seed", 1, "seed of the storms, of the matrix's sample and of the changed-block check")
	kills = flag.Int("storm.kills", 0, "how many times a storm kills the driver, in place of the test's own few")
)

// StormSeed is -storm.seed.
func StormSeed() uint64 { return *seed }

// StormKills is -storm.kills, or else the test's own number.
func StormKills(usual int) int { return cmp.Or(*kills, usual) }
