package node

// PodsUsing returns the UIDs of the pods that have a volume published, for reading or writing.
func (n *Node) PodsUsing(id string) (uids []string) {
	for _, target := range n.targetsOf(id) {
		if uid := target.podUID(); uid != "" {
			uids = append(uids, uid)
		}
	}
	return uids
}
