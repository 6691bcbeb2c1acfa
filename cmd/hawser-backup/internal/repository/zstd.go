package repository

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/kopia/kopia/repo/compression"
)

// wholeZstd takes the place of kopia's compressor, and has the same format. kopia's treats each content as a stream,
// which costs two goroutines for each block.
// The checksum is the only one of the data itself: kopia authenticates what was compressed, and hashes nothing again.
type wholeZstd struct {
	encoder *zstd.Encoder
	decoder *zstd.Decoder
	buffers sync.Pool
}

func init() {
	encoder, encoderErr := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(true),
		zstd.WithWindowSize(chunkSize), zstd.WithEncoderConcurrency(writers), zstd.WithZeroFrames(true))
	decoder, err := zstd.NewReader(nil, zstd.WithDecoderConcurrency(readsAhead))
	if err = cmp.Or(encoderErr, err); err != nil {
		panic(err)
	}
	z := &wholeZstd{encoder: encoder, decoder: decoder}
	z.buffers.New = func() any { return new(conversion) }
	compression.ByName[compressor], compression.ByHeaderID[z.HeaderID()] = z, z
}

func (*wholeZstd) HeaderID() compression.HeaderID { return compression.HeaderZstdFastest }

func (z *wholeZstd) header(to []byte) []byte {
	return binary.BigEndian.AppendUint32(to, uint32(z.HeaderID()))
}

func (z *wholeZstd) Compress(output io.Writer, input io.Reader) error {
	return z.convert(output, input, func(in, out []byte) ([]byte, error) {
		return z.encoder.EncodeAll(in, z.header(out)), nil
	})
}

func (z *wholeZstd) Decompress(output io.Writer, input io.Reader, withHeader bool) error {
	return z.convert(output, input, func(in, out []byte) (_ []byte, err error) {
		if withHeader {
			if in, withHeader = bytes.CutPrefix(in, z.header(out)); !withHeader {
				return nil, errors.New("the content has the header of another compressor")
			}
		}
		return z.decoder.DecodeAll(in, out)
	})
}

type conversion struct {
	in  bytes.Buffer
	out []byte
}

func (z *wholeZstd) convert(output io.Writer, input io.Reader, work func(in, out []byte) ([]byte, error)) (err error) {
	c := z.buffers.Get().(*conversion)
	defer z.buffers.Put(c)
	c.in.Reset()
	if _, err := c.in.ReadFrom(input); err != nil {
		return err
	}
	if c.out, err = work(c.in.Bytes(), c.out[:0]); err == nil {
		_, err = output.Write(c.out)
	}
	return err
}
