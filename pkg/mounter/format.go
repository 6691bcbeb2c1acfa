package mounter

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
)

// The filesystems that the driver makes.
const (
	Ext4 = "ext4"
	XFS  = "xfs"
)

const (
	mkfsLimit = time.Hour

	// ext4Features and xfsSettings keep a new mkfs from making what the oldest supported kernel cannot mount.
	ext4Features = "none,has_journal,ext_attr,resize_inode,dir_index,filetype,extent,64bit,flex_bg," +
		"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)

var xfsSettings = [][2]string{{"-s", "size=4096"}, {"-m", "bigtime=1"}, {"-m", "rmapbt=0"}, {"-i", "nrext64=0"}}

// MinSize returns the smallest device that can hold a filesystem of this type.
func MinSize(fsType string) int64 {
	if fsType == XFS {
		return 300 << 20
	}
	return 8 << 20
}

// MkfsOptions are pairs of a flag and its value, which only tune the new filesystem.
type MkfsOptions []string

var (
	mkfsFlags = map[string][]string{
		Ext4: {"-b", "-E", "-i", "-I", "-J", "-L", "-m", "-N", "-O", "-T"},
		XFS:  {"-b", "-d", "-i", "-l", "-L", "-m", "-n", "-s"},
	}
	mkfsValue = regexp.MustCompile(`^[\w^][\w^=,.-]*$`)
	// mkfsElsewhere matches the settings that make mkfs write to another place.
	mkfsElsewhere = regexp.MustCompile(`(^|,)(name|file|logdev|device|offset)\b`)
)

// ParseMkfsOptions reads options such as "-i 4096 -L data".
func ParseMkfsOptions(fsType, text string) (MkfsOptions, error) {
	var options MkfsOptions
	for words := strings.Fields(text); len(words) > 0; {
		flag, value := words[0], ""
		if words = words[1:]; len(flag) > 2 {
			flag, value = flag[:2], flag[2:]
		} else if len(words) > 0 {
			value, words = words[0], words[1:]
		}
		if !slices.Contains(mkfsFlags[fsType], flag) || !mkfsValue.MatchString(value) ||
			flag != "-L" && mkfsElsewhere.MatchString(value) {
			return nil, fmt.Errorf("%q is not accepted: %s takes %s, each with a value that names no file or device",
				strings.TrimSpace(flag+" "+value), fsType, strings.Join(mkfsFlags[fsType], " "))
		}
		options = append(options, flag, value)
	}
	return options, nil
}

// arguments never discards: that would erase the format mark, and a blank device has nothing to give back.
// Blocks and sectors of 4 KiB let the filesystem move to any device.
func (o MkfsOptions) arguments(fsType, device string) []string {
	if fsType == Ext4 {
		args, extended := []string{"-q", "-F", "-m", "0", "-b", "4096", "-T", "default", "-O", ext4Features}, ""
		for option := range slices.Chunk(o, 2) {
			if option[0] == "-E" { // of which mke2fs heeds only the last
				extended += option[1] + ","
			} else {
				args = append(args, option...)
			}
		}
		return append(args, "-E", extended+"nodiscard", device)
	}
	args, given := []string{"-q", "-f", "-K"}, strings.Join(o, " ")
	for _, setting := range xfsSettings {
		if setting[0] == "-s" && o.SmallSectors() { // a block is at least a sector
			continue
		}
		// mkfs.xfs refuses a setting that is given twice.
		name, _, _ := strings.Cut(setting[1], "=")
		if !regexp.MustCompile(setting[0] + ` (\S*,)?` + name + `\b`).MatchString(given) {
			args = append(args, setting[:]...)
		}
	}
	return slices.Concat(args, o, []string{device})
}

func (d *disk) format(ctx context.Context, fsType string, options MkfsOptions) error {
	if err := d.formatMark().set(); err != nil {
		return err
	}
	sector, err := d.sectorBytes()
	if err != nil {
		return err
	}
	if err := options.onSectors(sector).run(ctx, fsType, d.path); err != nil {
		return err
	}
	return d.formatMark().drop()
}

func (o MkfsOptions) run(ctx context.Context, fsType, device string, first ...string) error {
	args := append(first, o.arguments(fsType, device)...)
	_, err := command.Command{Name: "mkfs." + fsType, Args: args, Limit: mkfsLimit}.Run(ctx)
	return err
}

// isSmallUnit reports whether the value of -b or -s asks for less than 4 KiB.
func isSmallUnit(value string) bool {
	number, kibibytes := strings.CutSuffix(strings.ToLower(strings.TrimPrefix(value, "size=")), "k")
	bytes, err := strconv.ParseInt(number, 0, 32)
	if kibibytes {
		bytes <<= 10
	}
	return err == nil && bytes >= 512 && bytes < pageBytes
}

// SmallSectors reports whether the options need a device whose sectors are smaller than 4 KiB.
func (o MkfsOptions) SmallSectors() bool { return !slices.Equal(o, o.onSectors(pageBytes)) }

// onSectors raises the sizes that such a device cannot have. Only the node knows its sectors, and too late to refuse.
func (o MkfsOptions) onSectors(bytes int) MkfsOptions {
	raised := slices.Clone(o)
	for option := range slices.Chunk(raised, 2) {
		if bytes >= pageBytes && (option[0] == "-b" || option[0] == "-s") && isSmallUnit(option[1]) {
			option[1] = option[1][:strings.Index(option[1], "=")+1] + "4096"
		}
	}
	return raised
}
