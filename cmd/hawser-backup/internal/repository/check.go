package repository

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/object"
)

// locate returns where a content is stored. It fails unless the content's pack is listed and is long enough.
func (s *session) locate(ctx context.Context, id content.ID) (content.Info, error) {
	info, err := s.ContentInfo(ctx, id)
	if err != nil {
		return info, fmt.Errorf("no index has the content %v: %w", id, err)
	}
	return info, s.checkPack(ctx, info)
}

func (s *session) checkPack(ctx context.Context, info content.Info) error {
	blobs, err := s.blobs.all(ctx)
	switch pack, exists := blobs[info.PackBlobID]; {
	case err != nil:
		return err
	case !exists:
		return absence(fmt.Sprintf("the pack %s is missing", info.PackBlobID))
	case pack.Length < endOf(info):
		return absence(fmt.Sprintf("the pack %s has been cut short", info.PackBlobID))
	}
	return nil
}

func endOf(info content.Info) int64 { return int64(info.PackOffset) + int64(info.PackedLength) }

// absence is the error for a content that the target's listing shows to be missing.
type absence string

func (a absence) Error() string { return string(a) }
func (absence) Unwrap() error   { return blob.ErrBlobNotFound }

// GetContent reads a content. It remembers a content that exists and cannot be read, since no listing shows rot.
func (s *session) GetContent(ctx context.Context, id content.ID) ([]byte, error) {
	if _, err := s.locate(ctx, id); err != nil {
		return nil, err
	}
	return s.readLocated(ctx, id)
}

func (s *session) readLocated(ctx context.Context, id content.ID) ([]byte, error) {
	data, err := s.ContentReader().GetContent(ctx, id)
	if err != nil && ctx.Err() == nil {
		s.rotten.Store(&id)
	}
	return data, err
}

// checkUsable trusts the listing, unless a reader has noted the content as suspect or a writer has marked it deleted.
func (s *session) checkUsable(ctx context.Context, id content.ID) (pack blob.ID, _ error) {
	info, err := s.locate(ctx, id)
	if err == nil && (info.Deleted || s.suspect(info)) {
		_, err = s.GetContent(ctx, id)
	}
	return info.PackBlobID, err
}

func (s *session) suspect(info content.Info) bool {
	return len(s.suspects) > 0 && (s.suspects[info.ContentID.String()] || s.suspects[string(info.PackBlobID)])
}

// inPackOrder lets each part of a pack be fetched once.
func inPackOrder(a, b content.Info) int {
	return cmp.Or(cmp.Compare(a.PackBlobID, b.PackBlobID), cmp.Compare(a.PackOffset, b.PackOffset))
}

// check sets each record's Damage and Verification.
func (s *session) check(ctx context.Context, records []record) error {
	c, err := s.findDamage(ctx, records)
	if err != nil {
		return err
	}
	return c.date(ctx, records)
}

// findDamage sets the Damage of each record that lacks something. It reads directories and lists of chunks, each
// once however many backups share it, and no data.
func (s *session) findDamage(ctx context.Context, records []record) (*checker, error) {
	c := newChecker(s)
	c.usage = usage{}
	for _, r := range records {
		c.visit(ctx, object.EmptyID, r.top, true)
	}
	c.walk(ctx)
	for i, r := range records {
		if damage := c.damage[r.top]; damage != nil {
			records[i].Damage = damage.Error()
		}
	}
	return c, context.Cause(ctx)
}

// checker takes any error for damage. A failure of the storage ends the session, and so is never reported as damage.
type checker struct {
	*session
	// These leave out the objects that only stock kopia reads.
	zeros             []object.ID
	ignoreDirectories bool
	// onContent, if set, is told of every content of the objects that are whole.
	onContent func(content.ID)

	// parents and damage cover only directories and lists, since there are far more chunks.
	parents map[object.ID][]object.ID
	damage  map[object.ID]error
	unread  []branch
	usage   usage
}

// branch is a directory or a list.
type branch struct {
	id          object.ID
	isDirectory bool
	place       content.Info
}

func newChecker(s *session) *checker {
	return &checker{session: s, parents: map[object.ID][]object.ID{}, damage: map[object.ID]error{}}
}

// damageOf checks one backup, given its top directory.
func (c *checker) damageOf(ctx context.Context, top object.ID) error {
	c.visit(ctx, object.EmptyID, top, true)
	c.walk(ctx)
	return cmp.Or(context.Cause(ctx), c.damage[top])
}

func (c *checker) visit(ctx context.Context, parent, id object.ID, isDirectory bool) {
	parents, seen := c.parents[id]
	switch {
	case slices.Contains(c.zeros, id), seen && parents[len(parents)-1] == parent:
	case isList(id) || isDirectory:
		c.parents[id] = append(parents, parent)
		if !seen {
			c.unread = append(c.unread, branch{id, isDirectory, c.placeOf(ctx, id)})
		}
		c.blame(parent, c.damage[id])
	case c.damage[parent] == nil:
		contentID, _, _ := id.ContentID()
		if c.onContent != nil {
			c.onContent(contentID)
		}
		pack, damage := c.checkUsable(ctx, contentID)
		c.blame(parent, damage)
		c.usage.add(pack, parent)
	}
}

// blame passes damage up to everything that holds the object.
func (c *checker) blame(id object.ID, damage error) {
	if damage == nil || c.damage[id] != nil {
		return
	}
	c.damage[id] = damage
	for _, parent := range c.parents[id] {
		c.blame(parent, damage)
	}
}

func (c *checker) walk(ctx context.Context) {
	for len(c.unread) > 0 && ctx.Err() == nil {
		level := c.unread
		c.unread = nil
		slices.SortFunc(level, func(a, b branch) int { return inPackOrder(a.place, b.place) })
		_ = c.planReads(ctx, metadataBatch, func(add queue) (err error) { // it fails only with the context
			for i := 0; i < len(level) && err == nil; i++ {
				b := level[i]
				err = add(step{place: b.place, run: func(ctx context.Context) error {
					c.read(ctx, b)
					return nil
				}})
			}
			return err
		})
	}
}

func (c *checker) read(ctx context.Context, b branch) {
	err := c.eachChild(ctx, b, func(id object.ID, isDirectory bool) { c.visit(ctx, b.id, id, isDirectory) })
	if err == nil && c.onContent != nil {
		err = c.eachOwnContent(ctx, b, c.onContent)
	}
	if !b.isDirectory || !c.ignoreDirectories {
		c.blame(b.id, err)
	}
}
