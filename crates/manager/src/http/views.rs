//! The routes that only look. Those whose answer grows with the pool run off the threads that grant leases.

use axum::Json;
use axum::extract::Query;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use gpupool_pool::{
    Caller, Code, Problem, Reserved, Role, Sample, Status, StatusQuery, Usage, UsageQuery,
};

use super::extract::{ANYONE, Allowed, USER};
use super::limiter::Allowance;
use super::{Answer, Refusal};
use crate::metrics::Snapshot;
use crate::store;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// This much of an answer counts as one more request.
const BYTES_PER_REQUEST: usize = 32 << 10;

/// Say whose token this is.
#[utoipa::path(get, path = "/v1/whoami", tag = "views",
    responses((status = 200, description = "The caller", body = Caller)))]
pub async fn whoami(anyone: Allowed<ANYONE>) -> Answer<Caller> {
    Ok(Json(anyone.caller))
}

/// Show the nodes, devices, leases and queue.
#[utoipa::path(get, path = "/v1/status", tag = "views", params(StatusQuery),
    responses((status = 200, description = "The pool now", body = Status)))]
pub async fn status(
    user: Allowed<USER>,
    Query(query): Query<StatusQuery>,
) -> Result<Response, Refusal> {
    large(user, "application/json", move |user| {
        let status = user.act(|pool, caller| pool.status(caller, &query))?;
        serde_json::to_string(&status).map_err(internal)
    })
    .await
}

/// List the devices that are reserved for the caller, and the caller's leases of such devices.
#[utoipa::path(get, path = "/v1/reserved", tag = "views",
    responses((status = 200, description = "The devices and leases", body = Reserved)))]
pub async fn reserved(user: Allowed<USER>) -> Result<Response, Refusal> {
    large(user, "application/json", |user| {
        let reserved = user.act(|pool, caller| Ok(pool.reserved(caller)))?;
        serde_json::to_string(&reserved).map_err(internal)
    })
    .await
}

/// Show use over time: every five seconds for an hour, and every five minutes for a week.
#[utoipa::path(get, path = "/v1/history", tag = "views",
    responses((status = 200, description = "Oldest first", body = Vec<Sample>)))]
pub async fn history(user: Allowed<USER>) -> Answer<Vec<Sample>> {
    Ok(Json(user.service.history.lock().samples()))
}

/// Show who used what, for how long.
#[utoipa::path(get, path = "/v1/usage", tag = "views", params(UsageQuery),
    responses((status = 200, description = "Totals and records", body = Usage)))]
pub async fn usage(
    user: Allowed<USER>,
    Query(mut query): Query<UsageQuery>,
) -> Result<Response, Refusal> {
    let caller = &user.caller;
    if caller.role != Role::Admin && *query.user.get_or_insert(caller.name.clone()) != caller.name {
        return Err(Code::Forbidden.because("only an admin may see another user's use").into());
    }
    let (live, now, mark) =
        user.act(|pool, _| Ok((pool.live_usage(query.user.as_deref()), pool.now(), pool.mark())))?;
    // On a full disk, the leases that have just ended show once there is room.
    let _ = user.service.saved(mark).await;
    large(user, "application/json", move |user| {
        let usage = store::usage(&user.service.database, &query, live, now).map_err(internal)?;
        serde_json::to_string(&usage).map_err(internal)
    })
    .await
}

/// Give metrics to Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "views", responses((status = 200,
    description = "The metrics", body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(user: Allowed<USER>) -> Result<Response, Refusal> {
    large(user, OPEN_METRICS, |user| {
        let snapshot = user.act(|pool, caller| {
            let status = pool.status(caller, &StatusQuery::default())?;
            Ok(Snapshot { status, sample: pool.sample(), counts: pool.counts.clone() })
        })?;
        user.service.meters.text(snapshot).map_err(internal)
    })
    .await
}

async fn large(
    user: Allowed<USER>,
    content_type: &'static str,
    make: impl FnOnce(&Allowed<USER>) -> Result<String, Problem> + Send + 'static,
) -> Result<Response, Refusal> {
    let text = tokio::task::spawn_blocking(move || {
        // Requests that queued together must still answer for each other's size.
        let take = |count| user.service.limiter.take(Allowance::General(user.caller.token), count);
        take(0)?;
        let text = make(&user)?;
        let _ = take((text.len() / BYTES_PER_REQUEST).try_into().unwrap_or(u32::MAX));
        Ok::<_, Problem>(text)
    });
    Ok(([(CONTENT_TYPE, content_type)], text.await.map_err(internal)??).into_response())
}

fn internal(why: impl ToString) -> Problem {
    Code::Internal.because(why)
}
