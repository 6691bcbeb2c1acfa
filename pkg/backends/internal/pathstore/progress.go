package pathstore

func (t *trail) Progress() (all string) {
	for _, log := range t.logs {
		one := log.Progress()
		if one == "" {
			return ""
		}
		all += one
	}
	return all
}
