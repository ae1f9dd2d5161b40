// Package etcdmember adds and removes members of a stacked etcd, through its JSON gateway.
// Every call can be repeated after an interruption.
package etcdmember

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"kermo.dev/bootstrap/internal/pki"
)

type member struct {
	ID         string   `json:"ID,omitempty"`
	Name       string   `json:"name,omitempty"`
	PeerURLs   []string `json:"peerURLs,omitempty"`
	ClientURLs []string `json:"clientURLs,omitempty"`
	IsLearner  bool     `json:"isLearner,omitempty"`
}

// Client talks to whichever of its endpoints answers.
type Client struct {
	http      *http.Client
	endpoints []string
}

// New returns a client with the node's health-check certificate.
func New(store pki.Store, endpoints []string) (*Client, error) {
	tls, err := rest.TLSConfigFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{
		CAFile: store.Path("etcd/ca.crt"), CertFile: store.Path("etcd/healthcheck-client.crt"), KeyFile: store.Path("etcd/healthcheck-client.key"),
	}})
	if err != nil {
		return nil, err
	}
	return &Client{&http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{TLSClientConfig: tls}}, endpoints}, nil
}

// Add makes the member with this peer URL a learner, which cannot cost the cluster its quorum if
// it never starts. It returns the other members, as NAME=URL.
func (c *Client) Add(ctx context.Context, peerURL string) ([]string, error) {
	self, others, err := c.find(ctx, peerURL)
	if err != nil {
		return nil, err
	}
	var peers []string
	for _, other := range others {
		if other.Name == "" {
			return nil, fmt.Errorf("another member, at %v, has not started yet", other.PeerURLs)
		}
		peers = append(peers, other.Name+"="+other.PeerURLs[0])
	}
	if self == nil {
		_, err = c.call(ctx, "add", member{PeerURLs: []string{peerURL}, IsLearner: true})
	}
	return peers, err
}

// Started reports whether the member with this peer URL has ever run, and so has had data.
func (c *Client) Started(ctx context.Context, peerURL string) (bool, error) {
	self, _, err := c.find(ctx, peerURL)
	return self != nil && self.Name != "", err
}

// Promote gives the member its vote. It fails until the member has caught up.
func (c *Client) Promote(ctx context.Context, peerURL string) error {
	self, _, err := c.find(ctx, peerURL)
	if err != nil {
		return err
	}
	if self == nil {
		return fmt.Errorf("etcd has no member at %s", peerURL)
	}
	if self.IsLearner {
		_, err = c.call(ctx, "promote", member{ID: self.ID})
	}
	return err
}

// Remove takes the member out, unless it is the last.
func (c *Client) Remove(ctx context.Context, peerURL string) error {
	self, others, err := c.find(ctx, peerURL)
	if err != nil || self == nil || len(others) == 0 {
		return err
	}
	// A member may stop before it has answered the request for its own removal.
	c.endpoints = nil
	for _, other := range others {
		c.endpoints = append(c.endpoints, other.ClientURLs...)
	}
	c.endpoints = append(c.endpoints, self.ClientURLs...)
	_, err = c.call(ctx, "remove", member{ID: self.ID})
	return err
}

func (c *Client) find(ctx context.Context, peerURL string) (self *member, others []member, err error) {
	members, err := c.call(ctx, "list", member{})
	for _, m := range members {
		if slices.Contains(m.PeerURLs, peerURL) {
			self = &m
		} else {
			others = append(others, m)
		}
	}
	return self, others, err
}

func (c *Client) call(ctx context.Context, verb string, request member) ([]member, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	failures := []error{fmt.Errorf("no etcd endpoint would %s members", verb)}
	for _, endpoint := range c.endpoints {
		members, err := c.post(ctx, endpoint+"/v3/cluster/member/"+verb, body)
		if err == nil {
			return members, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

func (c *Client) post(ctx context.Context, url string, body []byte) ([]member, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(io.LimitReader(response.Body, 1<<20))
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", url, bytes.TrimSpace(answer))
	}
	var list struct {
		Members []member `json:"members"`
	}
	err = json.Unmarshal(answer, &list)
	return list.Members, err
}
