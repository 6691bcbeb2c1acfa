package wellknown

// RestoredFrom is the attribute in which a volume names the backup that its class's restoreFrom filled it from.
// Unlike a claim's annotations, a tenant cannot write it.
const RestoredFrom = "restoredFrom"

// RestoredAt is a claim's annotation with the time at which the claim last went back to older data, in RFC 3339.
// Each of the claim's schedules makes a backup after that time.
const RestoredAt = "csi.hawser.io/restored-at"
