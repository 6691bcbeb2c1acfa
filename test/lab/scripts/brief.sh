#!/bin/bash
# Runs the part of the lab that fits into CI, two packages at a time, the longest first.
set -euo pipefail
cd "$(dirname "$0")/.."

xargs -L1 -P2 go test -tags lab -count 1 -timeout 20m <<'END'
.           -run 'LocalImageEncrypted' -skip '/(From010|WithBackups|OutliveSources|DeleteInAnyOrder|GroupLife|GroupBackups|RestoreFrom)' -matrix.sample
./rbd       -run 'Frozen|Mistakes|NeedsNoRecovery|TestConformance/^Copies$' -matrix.sample
./iscsi     -run 'FailedLogin|MutualCHAPFor|SessionEnds|Reused|OneWriter|Ext4'
./nfs       -run 'TestStale|TestServerMoves|TestSubDir'
./lvm       -run 'OnlyThePassphrase|SecondStage|^TestConformance$/^(Data|Growth)$' -matrix.sample
./keys      -run 'StageMoves|SealedOrDown'
./migration -run 'TestLUN|TestExport'
./quota
END
