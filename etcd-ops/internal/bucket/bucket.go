// Package bucket keeps snapshots in S3-compatible storage.
package bucket

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/spf13/pflag"

	"kermo.dev/etcd-ops/internal/snapshot"
	"kermo.dev/staging/serve"
)

// Options name a place in a bucket.
type Options struct{ URL, Region, CACert, CredentialsFile string }

// AddFlags declares the flags.
func (o *Options) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&o.URL, "s3-url", "", "S3-compatible storage for snapshots, as https://HOST/BUCKET/PREFIX; one prefix for each cluster")
	flags.StringVar(&o.Region, "s3-region", "", "its region, if the server does not tell")
	flags.StringVar(&o.CACert, "s3-cacert", "", "CA bundle that verifies it, in place of the system's")
	flags.StringVar(&o.CredentialsFile, "s3-credentials-file", "", "file in the format of ~/.aws/credentials, in place of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

// A Bucket is one prefix of one bucket.
type Bucket struct {
	client             *minio.Client
	keys               *credentials.Credentials
	base, name, prefix string
}

// Open returns nil if the options name no storage. It sends nothing yet.
func Open(o Options) (*Bucket, error) {
	if o.URL == "" {
		if o != (Options{}) {
			return nil, errors.New("the other --s3 flags need --s3-url")
		}
		return nil, nil
	}
	u, err := url.Parse(o.URL)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || strings.Trim(u.Path, "/") == "" || u.User != nil || u.RawQuery != "" {
		return nil, errors.New("--s3-url must have the form https://HOST/BUCKET or https://HOST/BUCKET/PREFIX")
	}
	b := &Bucket{base: strings.TrimRight(o.URL, "/") + "/", keys: credentials.NewEnvAWS()}
	b.name, b.prefix, _ = strings.Cut(strings.Trim(u.Path, "/")+"/", "/")
	if o.CredentialsFile != "" {
		b.keys = credentials.New(keyFile(o.CredentialsFile))
	}
	if keys, err := b.keys.GetWithContext(nil); err != nil {
		return nil, fmt.Errorf("--s3-credentials-file: %w", err)
	} else if keys.AccessKeyID == "" || keys.SecretAccessKey == "" {
		return nil, errors.New("--s3-url needs keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give --s3-credentials-file")
	}
	transport, err := minio.DefaultTransport(true)
	if err != nil {
		return nil, err
	}
	if o.CACert != "" {
		pool, err := serve.LoadCAPool(o.CACert)
		if err != nil {
			return nil, fmt.Errorf("--s3-cacert: %w", err)
		}
		transport.TLSClientConfig.RootCAs = pool.Get()
	}
	b.client, err = minio.New(u.Host, &minio.Options{Creds: b.keys, Secure: u.Scheme == "https", Region: o.Region, Transport: transport, MaxRetries: 2})
	return b, err
}

// List returns the snapshots under the prefix, oldest first.
func (b *Bucket) List(ctx context.Context) (found []snapshot.Stored, err error) {
	b.keys.Expire() // so that rotated keys are read
	for object := range b.client.ListObjectsIter(ctx, b.name, minio.ListObjectsOptions{Prefix: b.prefix}) {
		if object.Err != nil {
			return nil, fmt.Errorf("listing %s: %w", b.base, object.Err)
		}
		name := strings.TrimPrefix(object.Key, b.prefix)
		if s, ok := snapshot.Describe(name, b.base+name, object.LastModified, object.Size); ok {
			found = append(found, s)
		}
	}
	return snapshot.ByAge(found), ctx.Err()
}

// Put uploads a local snapshot. The server checks each part against its digest.
func (b *Bucket) Put(ctx context.Context, local snapshot.Stored) error {
	options := minio.PutObjectOptions{ContentType: "application/octet-stream", SendContentMd5: true}
	if _, err := b.client.FPutObject(ctx, b.name, b.prefix+local.Name, local.Location, options); err != nil {
		return fmt.Errorf("uploading %s%s: %w", b.base, local.Name, err)
	}
	return nil
}

// Remove deletes a snapshot.
func (b *Bucket) Remove(ctx context.Context, name string) error {
	if err := b.client.RemoveObject(ctx, b.name, b.prefix+name, minio.RemoveObjectOptions{}); err != nil {
		return fmt.Errorf("removing %s%s: %w", b.base, name, err)
	}
	return nil
}
