package backends

import "os/exec"

// NeedPrograms returns a Finding for each of the programs that is not on the PATH. All come in one Debian package.
func NeedPrograms(debianPackage string, programs ...string) []Finding {
	var findings []Finding
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			findings = append(findings, Finding{
				Problem: "the program " + program + " is not installed",
				Cure:    "apt-get install " + debianPackage,
			})
		}
	}
	return findings
}
