//go:build lab

package lab_test

import (
	"errors"
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

func imagesInTwoGuests(t *testing.T) harness.Setup {
	s := harness.Setup{Size: 16 * harness.MiB, Channel: harness.Direct}
	for _, guest := range lab.Nodes(t, 1, 2) {
		guest.AtBoot(t, lab.QuickCryptsetup)
		s.Nodes = append(s.Nodes, guest.Host())
	}
	return s
}

func TestStandbyOfAnEncryptedImage(t *testing.T) {
	conformance.Run(t, conformance.Backend{
		New: imagesInTwoGuests, Features: imageInGuest.Features | conformance.Standbys,
		Only: []string{"Standby"}, OnlyEncrypted: true,
	})
}

func TestStormOfStandbysWithPowerCuts(t *testing.T) {
	t.Setenv("KERNEL_OPTIONS", "bare=1") // most of the storm's time goes into boots
	guests := lab.Nodes(t, 1, 2)
	t.Cleanup(func() { harness.Must(t, errors.Join(guests[0].PowerOff(), guests[1].PowerOff())) })
	conformance.StandbyStorm(t, imagesInTwoGuests(t), 8)
}
