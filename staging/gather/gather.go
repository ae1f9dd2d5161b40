// Package gather lets the writes to a connection share system calls. HTTP/2 over TLS makes one for
// each head, body and record, and on a busy connection they cost more than the requests do.
//
// A Conn behaves as if the kernel's buffer were larger: what Write has accepted is sent in order, also
// after Close, and a failure shows in a later Write. Nothing waits for a timer.
package gather

import (
	"net"
	"os"
	"runtime"
	"sync"
	"time"
)

const (
	// room is how much may wait before Write does.
	room = 128 << 10
	// linger is how long a closed connection goes on sending to a slow peer.
	linger = 30 * time.Second
)

// Conn is a connection whose writes are gathered. An idle one holds no buffer and no goroutine.
type Conn struct {
	net.Conn

	mu       sync.Mutex
	changed  sync.Cond
	waiting  *[]byte // nil if nothing waits
	sending  bool
	closed   bool
	deadline time.Time
	failure  error
}

// New takes over a connection.
func New(conn net.Conn) *Conn {
	c := &Conn{Conn: conn}
	c.changed.L = &c.mu
	return c
}

// Write waits only while the peer is far behind.
func (c *Conn) Write(data []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.awaitRoom(); err != nil {
		return 0, err
	}
	c.waiting = extend(c.waiting, data)
	if !c.sending {
		c.sending = true
		go c.send()
	}
	return len(data), nil
}

func (c *Conn) awaitRoom() error {
	for {
		switch {
		case c.closed:
			return net.ErrClosed
		case c.failure != nil:
			return c.failure
		case !c.deadline.IsZero() && time.Until(c.deadline) <= 0:
			return os.ErrDeadlineExceeded
		case c.waiting == nil || len(*c.waiting) < room:
			return nil
		case c.deadline.IsZero():
			c.changed.Wait()
		default:
			timer := time.AfterFunc(time.Until(c.deadline), func() {
				c.mu.Lock()
				defer c.mu.Unlock()
				c.changed.Broadcast()
			})
			c.changed.Wait()
			timer.Stop()
		}
	}
}

func (c *Conn) send() {
	runtime.Gosched() // whoever is about to write gets the chance
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.waiting != nil {
		batch := c.waiting
		c.waiting = nil
		c.changed.Broadcast()
		if c.failure == nil {
			c.mu.Unlock()
			_, err := c.Conn.Write(*batch)
			c.mu.Lock()
			c.failure = err
		}
		recycle(batch)
	}
	if c.sending = false; c.closed {
		_ = c.Conn.Close() // Close has returned
	}
}

// Close ends reads and writes at once, and the connection once all has been sent.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	c.closed = true
	c.changed.Broadcast()
	if !c.sending {
		return c.Conn.Close()
	}
	if err := c.Conn.SetWriteDeadline(time.Now().Add(linger)); err != nil {
		return err
	}
	return c.Conn.SetReadDeadline(time.Unix(1, 0))
}

// Read fails with net.ErrClosed after Close, even while the connection lingers.
func (c *Conn) Read(into []byte) (int, error) {
	n, err := c.Conn.Read(into)
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.closed {
			err = net.ErrClosed
		}
	}
	return n, err
}

// SetWriteDeadline bounds the wait in Write. What has been accepted is still sent.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deadline = t
	c.changed.Broadcast()
	return nil
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	return c.Conn.SetReadDeadline(t)
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// Listener gathers the writes of the connections that it accepts.
type Listener struct{ net.Listener }

// Accept implements net.Listener.
func (l Listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return New(conn), nil
}
