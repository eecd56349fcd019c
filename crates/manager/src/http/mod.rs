//! The HTTPS JSON API. A handler only checks who asks, calls the pool, and waits for its news.

mod admin;
mod conversation;
mod extract;
mod leases;
mod limiter;
mod nodes;
mod server;
mod views;

use std::sync::Arc;

use axum::body::{Bytes, to_bytes};
use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use gpupool_pool::{Code, Problem};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use limiter::Limiter;
pub use server::{bind, serve};

use crate::service::Service;

type Shared = State<Arc<Service>>;
type Answer<T> = Result<Json<T>, Refusal>;

#[derive(OpenApi)]
#[openapi(
    info(title = "gpupool", description = "Leases GPUs, or parts of them, from a pool."),
    components(schemas(Problem)),
    security(("token" = []))
)]
struct Description;

pub fn router(service: Arc<Service>) -> Router {
    let (router, mut description) = OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(leases::ask))
        .routes(routes!(leases::hold))
        .routes(routes!(leases::leave))
        .routes(routes!(leases::release))
        .routes(routes!(nodes::heartbeat))
        .routes(routes!(nodes::drain))
        .routes(routes!(nodes::undrain))
        .routes(routes!(nodes::reserve, nodes::unreserve))
        .routes(routes!(nodes::remove_node))
        .routes(routes!(admin::tokens, admin::create_token))
        .routes(routes!(admin::revoke_token))
        .routes(routes!(admin::quotas))
        .routes(routes!(admin::set_quota))
        .routes(routes!(admin::settings, admin::change_settings))
        .routes(routes!(views::whoami))
        .routes(routes!(views::status))
        .routes(routes!(views::reserved))
        .routes(routes!(views::history))
        .routes(routes!(views::usage))
        .routes(routes!(views::metrics))
        .split_for_parts();
    complete(&mut description);
    let description = Bytes::from(description.to_json().expect("it has only text for keys"));
    let describe = async move || ([(CONTENT_TYPE, "application/json")], description.clone());
    let api = router
        .route("/v1/openapi.json", get(describe))
        .fallback(async || Refusal(Code::NotFound.because("no such route; see /v1/openapi.json")))
        .with_state(service.clone());
    crate::dashboard::mount(api).layer(middleware::from_fn_with_state(service, finish))
}

/// Adds what every route has: the token, and the body of a refusal.
fn complete(description: &mut utoipa::openapi::OpenApi) {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", bearer);
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let refusal = ResponseBuilder::new().description("A refusal");
    let refusal = refusal.content("application/json", problem).build();
    for path in description.paths.paths.values_mut() {
        let methods =
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
        for operation in methods.into_iter().flatten() {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
        }
    }
}

/// Counts an answer, and gives the router's own refusals the form of all others.
async fn finish(State(service): Shared, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let mut response = next.run(request).await;
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json");
    if response.status() == StatusCode::METHOD_NOT_ALLOWED {
        let problem = Code::MethodNotAllowed.because("this route does not take that method");
        response = Refusal(problem).into_response();
    } else if response.status().is_client_error() && !is_json {
        let text = to_bytes(response.into_body(), 64 << 10).await.unwrap_or_default();
        response = Refusal(Code::Malformed.because(String::from_utf8_lossy(&text))).into_response();
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    service.meters.count_request(route, response.status().as_u16());
    response
}

pub struct Refusal(Problem);

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.0.code {
            Code::Unauthorized => Some([(WWW_AUTHENTICATE, "Bearer")]),
            Code::TooFrequent => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        let status = StatusCode::from_u16(self.0.code.status());
        (status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), advice, Json(self.0)).into_response()
    }
}
