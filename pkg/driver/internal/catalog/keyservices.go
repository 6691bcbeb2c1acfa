package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/keys"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

func (c *Catalog) openKeyServices(configured map[string]config.Store) error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(configured)) {
		p := params.New(configured[name])
		dir := p.String("secretDir", "")
		if dir != "" && !filepath.IsAbs(dir) {
			p.Fail("secretDir", "%q is not an absolute path", dir)
		}
		c.KeyServices = append(c.KeyServices, keys.OpenVault(name, p, secretsIn(dir)))
		if err := p.Err(); err != nil {
			errs = append(errs, fmt.Errorf("key service %q: %w", name, err))
		}
	}
	return errors.Join(errs...)
}

func secretsIn(dir string) func(context.Context) (backends.Secrets, error) {
	return func(ctx context.Context) (backends.Secrets, error) {
		secrets, err := secretdir.Read(dir)
		operation.Conceal(ctx, slices.Collect(maps.Values(secrets))...)
		if err != nil {
			return nil, fault.Precondition.Errorf("its secretDir cannot be read; mount the Secret there: %w", err)
		}
		return secrets, nil
	}
}

// KeyService returns the one that a class names. It is a fault.Precondition if that is not configured.
func (c *Catalog) KeyService(name string) (*keys.Vault, error) {
	var names []string
	for _, service := range c.KeyServices {
		if names = append(names, service.Name); strings.EqualFold(service.Name, name) {
			return service, nil
		}
	}
	return nil, fault.Precondition.Errorf(`the parameter "keyService": %q is not configured (keyServices: %s)`,
		name, cmp.Or(strings.Join(names, ", "), "none"))
}
