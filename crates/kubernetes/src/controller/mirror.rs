//! A copy of some of the cluster's objects that a watch keeps up, and writes that allow for its lagging.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{DeleteParams, ListParams, PostParams, WatchEvent, WatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// All is listed again this often, which also gets past a connection that has died in silence.
const LONGEST_WATCH: Duration = Duration::from_secs(120);
const BEFORE_LISTING_AGAIN: Duration = Duration::from_secs(1);

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned
        + Serialize
        + Send
        + Sync
        + 'static
{
}

/// By UID, once they have been listed.
type Objects<K> = Option<BTreeMap<Option<String>, Arc<K>>>;

pub struct Mirror<K> {
    api: Api<K>,
    selection: ListParams,
    objects: watch::Receiver<Objects<K>>,
    follower: JoinHandle<()>,
}

impl<K: Object> Mirror<K> {
    /// `fields` is a field selector.
    pub fn start(api: Api<K>, fields: &str, changed: &Arc<Notify>) -> Self {
        let (sender, objects) = watch::channel(None);
        let selection = ListParams::default().fields(fields);
        let (source, wanted, changed) = (api.clone(), selection.clone(), changed.clone());
        let follower = tokio::spawn(async move {
            loop {
                let round = follow(&source, &wanted, &sender, &changed);
                if let Ok(Err(error)) = timeout(LONGEST_WATCH, round).await {
                    tracing::warn!("cannot watch {}: {error}; trying again", K::plural(&()));
                }
                sleep(BEFORE_LISTING_AGAIN).await;
            }
        });
        Self { api, selection, objects, follower }
    }

    pub fn objects(&self) -> Option<Vec<Arc<K>>> {
        Some(self.objects.borrow().as_ref()?.values().cloned().collect())
    }

    /// The objects as they are at this instant.
    pub async fn read_afresh(&self) -> kube::Result<Vec<Arc<K>>> {
        Ok(self.api.list(&self.selection).await?.into_iter().map(Arc::new).collect())
    }
}

impl<K> Drop for Mirror<K> {
    fn drop(&mut self) {
        self.follower.abort();
    }
}

async fn follow<K: Object>(
    api: &Api<K>,
    selection: &ListParams,
    objects: &watch::Sender<Objects<K>>,
    changed: &Notify,
) -> kube::Result<()> {
    let list = api.list(selection).await?;
    let version = list.metadata.resource_version.clone().unwrap_or_default();
    objects.send_replace(Some(list.into_iter().map(|it| (it.uid(), Arc::new(it))).collect()));
    changed.notify_one();
    let field_selector = selection.field_selector.clone();
    let selection = WatchParams { field_selector, ..WatchParams::default() };
    let mut events = pin!(api.watch(&selection, &version).await?);
    while let Some(event) = events.next().await {
        let (uid, object) = match event? {
            WatchEvent::Added(it) | WatchEvent::Modified(it) => (it.uid(), Some(Arc::new(it))),
            WatchEvent::Deleted(it) => (it.uid(), None),
            WatchEvent::Bookmark(_) => continue,
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
        };
        objects.send_modify(|objects| {
            let objects = objects.get_or_insert_default();
            match object {
                Some(object) => objects.insert(uid, object),
                None => objects.remove(&uid),
            };
        });
        changed.notify_one();
    }
    Ok(())
}

/// Replaces the version that the object names, or creates one that names none. If the cluster has moved on, nothing
/// is written: the mirror will catch up, and the next pass decide again.
pub async fn write<K: Object>(api: &Api<K>, object: &K) -> kube::Result<()> {
    let (how, exists) = (PostParams::default(), object.resource_version().is_some());
    let outcome = if exists {
        api.replace(&object.name_any(), &how, object).await
    } else {
        api.create(&how, object).await
    };
    match outcome {
        Err(kube::Error::Api(it))
            if it.is_conflict() || it.is_already_exists() || (exists && it.is_not_found()) =>
        {
            Ok(())
        }
        other => other.map(drop),
    }
}

pub async fn delete<K: Object>(api: &Api<K>, name: &str) -> kube::Result<()> {
    api.delete_opt(name, &DeleteParams::default()).await.map(drop)
}
