package main

import (
	"context"
	"flag"
	"os"
	"runtime"
	"syscall"
)

// hold takes memory and threads, and keeps them.
func hold(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("hold", flag.ExitOnError)
	mebibytes := flags.Int("memory", 1, "how many MiB to take")
	threads := flags.Int("threads", 0, "how many threads to start")
	if err := flags.Parse(args); err != nil {
		return err
	}
	memory, err := syscall.Mmap(-1, 0, *mebibytes<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return err
	}
	for i := 0; i < len(memory); i += os.Getpagesize() {
		memory[i] = 1
	}
	for range *threads {
		go func() {
			runtime.LockOSThread()
			<-ctx.Done()
		}()
	}
	<-ctx.Done()
	return nil
}
