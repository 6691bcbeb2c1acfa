package wellknown

// RestoredFrom is the attribute in which a volume names the backup that its class's restoreFrom filled it from.
// Unlike a claim's annotations, a tenant cannot write it.
const RestoredFrom = "restoredFrom"
