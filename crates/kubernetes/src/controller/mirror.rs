//! A copy of some of the cluster's objects that a watch keeps up, and writes that allow for its lagging.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use kube::api::{DeleteParams, ListParams, ObjectList, PostParams, WatchEvent, WatchParams};
use kube::core::Request;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::Failure;

/// All is listed again this often, which also gets past a connection that has died in silence.
const LONGEST_WATCH: Duration = Duration::from_secs(120);
const BEFORE_LISTING_AGAIN: Duration = Duration::from_secs(1);

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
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
    pub async fn read_afresh(&self) -> Result<Vec<Arc<K>>, Failure> {
        Ok(list(&self.api, &self.selection).await?.into_iter().map(Arc::new).collect())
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
) -> Result<(), Failure> {
    let list = list(api, selection).await?;
    let version = list.metadata.resource_version.clone().unwrap_or_default();
    objects.send_replace(Some(list.into_iter().map(|it| (it.uid(), Arc::new(it))).collect()));
    changed.notify_one();
    let field_selector = selection.field_selector.clone();
    let selection = WatchParams { field_selector, ..WatchParams::default() };
    let request = Request::new(api.resource_url()).watch(&selection, &version)?;
    let (mut events, mut line) = (pin!(answer(api, request).await?), Vec::new());
    while events.read_until(b'\n', &mut line).await? > 0 {
        let (uid, object) = match parse::<WatchEvent<K>>(&mem::take(&mut line))? {
            WatchEvent::Added(it) | WatchEvent::Modified(it) => (it.uid(), Some(Arc::new(it))),
            WatchEvent::Deleted(it) => (it.uid(), None),
            WatchEvent::Bookmark(_) => continue,
            WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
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

async fn list<K: Object>(api: &Api<K>, selection: &ListParams) -> Result<ObjectList<K>, Failure> {
    let request = Request::new(api.resource_url()).list(selection)?;
    let mut bytes = Vec::new();
    pin!(answer(api, request).await?).read_to_end(&mut bytes).await?;
    Ok(parse(&bytes)?)
}

async fn answer<K: Object>(
    api: &Api<K>,
    request: hyper::Request<Vec<u8>>,
) -> kube::Result<impl AsyncBufRead> {
    api.clone().into_client().request_stream(request).await
}

/// A claim's parameters may hold bytes that are not UTF-8, for which `kube` would refuse the whole answer.
fn parse<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    serde_json::from_str(&String::from_utf8_lossy(bytes))
}

/// Replaces the version that the object names, or creates one that names none. If the cluster has moved on, nothing
/// is written: the mirror will catch up, and the next pass decide again.
pub async fn write<K: Object + Serialize>(api: &Api<K>, object: &K) -> kube::Result<()> {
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
