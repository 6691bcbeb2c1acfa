package snapshots

// ClaimLabel has the UID of the claim that a schedule backed up, so that an empty claim of the same name is not taken
// for a lost one. Trust it only on a content.
const ClaimLabel = "csi.hawser.io/claim-uid"
