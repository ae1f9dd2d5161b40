package rest

import (
	"fmt"
	"net/http"
	"reflect"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	kjson "sigs.k8s.io/json"

	"kermo.dev/apiserver/internal/budget"
	"kermo.dev/apiserver/internal/watchcache"
	"kermo.dev/apiserver/internal/wire"
)

// deleteWorkers is how many deletes of one collection run at once. They share etcd's fsyncs.
const deleteWorkers = 8

// deleteOptions come from the body, or from the query if there is none.
func (x *exchange) deleteOptions() (*metav1.DeleteOptions, error) {
	body, err := x.readBody()
	if err != nil {
		return nil, err
	}
	mediaType, model := x.contentType(), budget.ModelOf(reflect.TypeFor[metav1.DeleteOptions]())
	if len(body) > 0 && mediaType == runtime.ContentTypeYAML {
		if body, _, err = x.yamlToJSON(body); err != nil {
			return nil, err
		}
	}
	if len(body) > 0 && mediaType == runtime.ContentTypeProtobuf {
		err = x.affordEnvelope(model, body)
	} else {
		err = x.afford(model.JSON(body))
	}
	if err != nil {
		return nil, err
	}
	options := new(metav1.DeleteOptions)
	switch {
	case len(body) == 0:
		err = metav1.Convert_url_Values_To_v1_DeleteOptions(&x.info.Query, options, nil)
	case mediaType == runtime.ContentTypeProtobuf:
		if _, body, err = wire.Unwrap(body); err == nil {
			err = options.Unmarshal(body)
		}
	case mediaType == runtime.ContentTypeJSON, mediaType == runtime.ContentTypeYAML, mediaType == "":
		err = kjson.UnmarshalCaseSensitivePreserveInts(body, options)
	default:
		return nil, unsupportedMedia(mediaType, runtime.ContentTypeJSON, runtime.ContentTypeYAML, runtime.ContentTypeProtobuf)
	}
	if err != nil {
		return nil, apierrors.NewBadRequest("cannot read the DeleteOptions: " + err.Error())
	}
	if options.Kind != "" && options.Kind != "DeleteOptions" {
		return nil, apierrors.NewBadRequest("the body of a delete must be DeleteOptions, not " + options.Kind)
	}
	options.TypeMeta = metav1.TypeMeta{}
	options.IgnoreStoreReadErrorWithClusterBreakingPotential = nil // off at this API level
	return options, invalidOptions("DeleteOptions", metavalidation.ValidateDeleteOptions(options))
}

func (x *exchange) deleteOne() error {
	options, err := x.deleteOptions()
	if err != nil {
		return err
	}
	done, err := x.newWrite(options.DryRun).delete(options)
	if err != nil {
		return err
	}
	if orphan := options.OrphanDependents; !done.removed && orphan != nil && !*orphan { //nolint:staticcheck // old clients still send it
		return x.sendEntry(http.StatusAccepted, done.entry)
	}
	if !done.removed || x.kind.ReturnDeleted {
		return x.sendEntry(http.StatusOK, done.entry)
	}
	obj, err := x.kind.collection.Decode(done.entry)
	if err != nil {
		return err
	}
	return x.sendObject(http.StatusOK, &metav1.Status{Status: metav1.StatusSuccess, Details: &metav1.StatusDetails{
		Name: obj.GetName(), Group: x.kind.GroupVersion.Group, Kind: x.kind.Plural, UID: obj.GetUID(),
	}})
}

// deleteCollection answers with the objects as they were when they were listed.
func (x *exchange) deleteCollection() error {
	options, err := x.deleteOptions()
	if err != nil {
		return err
	}
	entries, meta, err := x.find()
	if err != nil {
		return err
	}
	group, failed := errgroup.WithContext(x.ctx)
	group.SetLimit(deleteWorkers)
	for _, entry := range entries {
		if failed.Err() != nil {
			break
		}
		group.Go(func() (err error) {
			defer func() { // the server's own recover does not cover this goroutine
				if cause := recover(); cause != nil {
					err = fmt.Errorf("deleting %s hit a fault in the apiserver: %v", entry.Key, cause)
				}
			}()
			w := x.newWrite(options.DryRun)
			_, w.Name = watchcache.SplitKey(entry.Key)
			if _, err := w.delete(options); !apierrors.IsNotFound(err) {
				return err
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if err := x.ctx.Err(); err != nil {
		return err
	}
	return x.sendEntries(entries, meta)
}
