//! The routes of a node.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use gpupool_pool::{Heartbeat, NodeStatus, Orders, Reservation};

use super::extract::{ADMIN, Allowed, Body, NODE};
use super::limiter::Allowance;
use super::{Answer, Refusal};
use crate::pool::{Millis, Pool, Topic};

const MAX_HEARTBEAT: usize = 1 << 20;
const LONGEST_WAIT: Millis = 2000;

/// Join the pool, or stay in it.
///
/// The answer is all that the node should hold. It waits up to two seconds for that to change.
#[utoipa::path(post, path = "/v1/nodes/{name}/heartbeat", tag = "nodes",
    params(("name" = String, Path)), request_body = Heartbeat,
    responses((status = 200, description = "The node's orders", body = Orders)))]
pub async fn heartbeat(
    node: Allowed<NODE>,
    Path(name): Path<String>,
    Body(mut heartbeat): Body<Heartbeat, MAX_HEARTBEAT>,
) -> Answer<Orders> {
    let service = &node.service;
    let allowance = Allowance::Node(node.caller.token, node.address, blake3::hash(name.as_bytes()));
    service.limiter.take(allowance, 1)?;
    let address = &mut heartbeat.identity.address;
    if let Some(bound) = address.parse::<SocketAddr>().ok().filter(|it| it.ip().is_unspecified()) {
        *address = SocketAddr::new(node.address, bound.port()).to_string();
    }
    let wait = heartbeat.report.wait_ms.min(LONGEST_WAIT);
    let (beat, timeout) =
        node.act(|pool, caller| Ok((pool.heartbeat(caller, &name, heartbeat)?, pool.timeout())))?;
    let patience = Duration::from_millis(wait.min(timeout / 3));
    let news = |pool: &Pool| pool.has_news(&beat).then_some(());
    service.until(Topic::Node(beat.node.clone()), patience, news).await;
    Ok(Json(node.act(|pool, _| pool.orders(&beat))?))
}

/// Stop new leases on a node. Those that it has go on.
#[utoipa::path(post, path = "/v1/nodes/{name}/drain", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeStatus)))]
pub async fn drain(admin: Allowed<ADMIN>, Path(name): Path<String>) -> Answer<NodeStatus> {
    Ok(Json(admin.change(|pool, _| pool.drain(&name, true)).await?))
}

/// Let a node take leases again.
#[utoipa::path(post, path = "/v1/nodes/{name}/undrain", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeStatus)))]
pub async fn undrain(admin: Allowed<ADMIN>, Path(name): Path<String>) -> Answer<NodeStatus> {
    Ok(Json(admin.change(|pool, _| pool.drain(&name, false)).await?))
}

/// Take a node out of the queue, and let one user's scheduler hand out its devices. Its leases go on.
#[utoipa::path(put, path = "/v1/nodes/{name}/reservation", tag = "nodes", params(("name" = String, Path)),
    request_body = Reservation, responses((status = 200, description = "The node", body = NodeStatus)))]
pub async fn reserve(
    admin: Allowed<ADMIN>,
    Path(name): Path<String>,
    Body(reservation): Body<Reservation>,
) -> Answer<NodeStatus> {
    Ok(Json(admin.change(|pool, _| pool.reserve(&name, Some(reservation))).await?))
}

/// Give a reserved node back to the queue. Its leases go on.
#[utoipa::path(delete, path = "/v1/nodes/{name}/reservation", tag = "nodes", params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeStatus)))]
pub async fn unreserve(admin: Allowed<ADMIN>, Path(name): Path<String>) -> Answer<NodeStatus> {
    Ok(Json(admin.change(|pool, _| pool.reserve(&name, None)).await?))
}

/// Forget a node that is lost.
#[utoipa::path(delete, path = "/v1/nodes/{name}", tag = "nodes", params(("name" = String, Path)),
    responses((status = 204, description = "It is forgotten")))]
pub async fn remove_node(
    admin: Allowed<ADMIN>,
    Path(name): Path<String>,
) -> Result<StatusCode, Refusal> {
    admin.change(|pool, _| pool.remove_node(&name)).await?;
    Ok(StatusCode::NO_CONTENT)
}
