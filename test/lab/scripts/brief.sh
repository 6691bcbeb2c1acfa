#!/bin/bash
# Runs the part of the lab that fits into CI, two packages at a time, the longest first.
set -euo pipefail
cd "$(dirname "$0")/.."

xargs -L1 -P2 go test -tags lab -count 1 -timeout 20m <<'END'
./rbd       -run 'Frozen|TwoControllers|Mistakes|HalfMade|KilledCall|DeletedClone|TestConformance/^(Data|Copies)$' -matrix.sample
.           -run 'LocalImageEncrypted/^(Data|ReadOnly|SubPath|Repeats|Growth|Copies)$' -matrix.sample
./iscsi     -run 'FailedLogin|MutualCHAPFor|SessionEnds|Reused|OneWriter|Ext4'
./nfs       -run 'TestStale|TestDeadServer|TestServerMoves|TestWrongExport|TestSubDir'
./lvm       -run 'OnlyThePassphrase|SecondStage|^TestConformance$/^(Data|Growth)$' -matrix.sample
./keys      -run 'StageMoves|SealedOrDown'
./migration -run 'TestLUN|TestExport'
./quota
END
