//! gRPC's calls of one request and one answer, served on a Unix socket.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::future::ready;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;

use super::Plugin;
use crate::Failure;

const LARGEST_REQUEST: usize = 1 << 20;

/// The status codes that the plugin gives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    InvalidArgument = 3,
    Unimplemented = 12,
}

pub struct Call {
    pub method: String,
    /// How long the caller waits.
    pub timeout: Option<Duration>,
    body: Bytes,
}

impl Call {
    /// A body is a byte that says whether it is compressed, a length, and the message.
    pub fn message<M: Message + Default>(&self) -> Result<M, Refusal> {
        match self.body.split_first_chunk() {
            Some((&[0, a, b, c, d], rest))
                if rest.len() == u32::from_be_bytes([a, b, c, d]) as usize =>
            {
                M::decode(rest).map_err(|_| Refusal::InvalidArgument)
            }
            Some(([1, ..], _)) => Err(Refusal::Unimplemented),
            _ => Err(Refusal::InvalidArgument),
        }
    }
}

/// Its file goes with it, which is how kubelet learns that the plugin has stopped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    pub fn bind(path: PathBuf) -> Result<Self, Failure> {
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path).and_then(|listener| {
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok((listener, fs::metadata(&path)?.ino()))
        });
        let (listener, inode) =
            listener.map_err(|why| format!("cannot listen on {}: {why}", path.display()))?;
        Ok(Self { listener, path, inode })
    }

    pub async fn serve(&self, plugin: &Arc<Plugin>) -> Failure {
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => TokioIo::new(stream),
                Err(why) => {
                    return format!("cannot accept on {}: {why}", self.path.display()).into();
                }
            };
            let plugin = plugin.clone();
            let service = service_fn(move |request| respond(plugin.clone(), request));
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service),
            );
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A successor may have started before this one stops.
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn respond(
    plugin: Arc<Plugin>,
    request: Request<Incoming>,
) -> Result<Response<impl Body<Data = Bytes, Error = Infallible>>, Failure> {
    let (head, body) = request.into_parts();
    let call = Call {
        method: head.uri.path().into(),
        timeout: head.headers.get("grpc-timeout").and_then(|it| timeout(it.to_str().ok()?)),
        body: Limited::new(body, LARGEST_REQUEST).collect().await?.to_bytes(),
    };
    let (status, body) = match plugin.answer(&call).await {
        Ok(message) => {
            (0, [&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat())
        }
        Err(refusal) => (refusal as u16, Vec::new()),
    };
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from(status));
    let body = Full::from(body).with_trailers(ready(Some(Ok(trailers))));
    Ok(Response::builder().header(CONTENT_TYPE, "application/grpc").body(body)?)
}

fn timeout(text: &str) -> Option<Duration> {
    let (amount, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(amount.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::messages::Claim;

    #[test]
    fn only_a_whole_plain_message_is_read() {
        let read = |body: &'static [u8]| {
            let call = Call { method: String::new(), timeout: None, body: body.into() };
            call.message::<Claim>().map(|claim| claim.uid)
        };
        assert_eq!(read(b"\0\0\0\0\x03\x12\x01x"), Ok("x".into()));
        assert_eq!(read(b"\x01\0\0\0\x03\x12\x01x"), Err(Refusal::Unimplemented));
        for body in [&b""[..], b"\0\0\0\0\x04\x12\x01x", b"\0\0\0\0\x02\x12\x01"] {
            assert_eq!(read(body), Err(Refusal::InvalidArgument));
        }
        let times = ["44999999u", "2S", "", "S", "1é"].map(|it| Some(timeout(it)?.as_secs()));
        assert_eq!(times, [Some(44), Some(2), None, None, None]);
    }
}
