package daemon

import (
	"flag"
	"fmt"
	"io"
	"strconv"

	"github.com/go-logr/zapr"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"
)

// debugVerbosity is the -v from which debug messages appear. Clusters commonly run at 2.
const debugVerbosity = 4

var level = zap.NewAtomicLevel()

// SetVerbosity changes the level of the running process, as -v does at its start.
func SetVerbosity(v int) error {
	if v < 0 || v > 100 {
		return fmt.Errorf("verbosity %d is not between 0 and 100", v)
	}
	if v < debugVerbosity {
		v = 0
	}
	level.SetLevel(zapcore.Level(-v)) // klog's V(n) arrives as zap's level -n
	var klogFlags flag.FlagSet
	klog.InitFlags(&klogFlags)
	return klogFlags.Set("v", strconv.Itoa(v))
}

func startLogging(out io.Writer, format string, verbosity int) (*zap.Logger, error) {
	config := zap.NewProductionEncoderConfig()
	config.EncodeTime = zapcore.ISO8601TimeEncoder
	config.EncodeDuration = zapcore.StringDurationEncoder
	config.EncodeLevel = func(l zapcore.Level, enc zapcore.PrimitiveArrayEncoder) {
		zapcore.LowercaseLevelEncoder(max(l, zapcore.DebugLevel), enc)
	}
	var encoder zapcore.Encoder
	switch format {
	case "text":
		encoder = zapcore.NewConsoleEncoder(config)
	case "json":
		encoder = zapcore.NewJSONEncoder(config)
	default:
		return nil, fmt.Errorf("--logging-format is %q, but must be text or json", format)
	}
	if err := SetVerbosity(verbosity); err != nil {
		return nil, fmt.Errorf("-v: %w", err)
	}
	log := zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(out)), level))
	zap.ReplaceGlobals(log)
	zap.RedirectStdLog(log)
	klog.SetLogger(zapr.NewLogger(log))
	return log, nil
}
