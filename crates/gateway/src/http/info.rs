//! The routes that describe the server. None of them waits for anything, so they answer at once under any load.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use omni_orchestrator::{Stats, Status};
use serde_json::{Value, json};

use super::{error, unix_time};
use crate::{Gateway, Offer, metrics};

pub async fn live() -> Json<Value> {
    Json(json!({"status": "alive"}))
}

pub async fn health(State(gateway): State<Arc<Gateway>>) -> (StatusCode, Json<Value>) {
    match obstacle(&gateway) {
        None => (StatusCode::OK, Json(json!({"status": "healthy"}))),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "unhealthy", "reason": reason}))),
    }
}

pub async fn models(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    let (root, created) = (&gateway.settings.root, unix_time(gateway.started));
    let card = |name| {
        json!({
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "omni",
            "root": root,
            // Clients written for vLLM index these.
            "parent": null,
            "max_model_len": null,
            "permission": [],
        })
    };
    Json(json!({"object": "list", "data": gateway.settings.names.iter().map(card).collect::<Value>()}))
}

/// What a user interface needs to fill in its form and show the load.
pub async fn status(State(gateway): State<Arc<Gateway>>) -> Json<Value> {
    let stats = stats(&gateway);
    Json(json!({
        "state": obstacle(&gateway).unwrap_or("ready"),
        "model": gateway.service().map(|service| describe(&service.offer)),
        "waiting": stats.waiting,
        "running": stats.running,
        "ready_replicas": stats.ready_replicas,
    }))
}

pub async fn metrics(State(gateway): State<Arc<Gateway>>) -> Response {
    match gateway.metrics.render(stats(&gateway)) {
        Ok(text) => ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response(),
        Err(_) => error::reply(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the metrics"),
    }
}

/// `tests/test_openapi.py` holds the server to this document.
pub async fn openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
}

/// Why no image can be drawn now.
fn obstacle(gateway: &Gateway) -> Option<&'static str> {
    match gateway.service().map(|service| service.orchestrator.status().borrow().clone()) {
        Some(Status::Ready) => None,
        None => Some("fetching the model"),
        Some(Status::Loading { .. }) => Some("loading the model"),
        Some(Status::WarmingUp) => Some("warming up"),
        Some(Status::Restarting) => Some("restarting"),
        Some(Status::Stopped(_)) => Some("stopping"),
    }
}

fn stats(gateway: &Gateway) -> Stats {
    gateway.service().map(|service| service.orchestrator.stats()).unwrap_or_default()
}

fn describe(Offer { model, device, parallel, max_pixels, .. }: &Offer) -> Value {
    json!({
        "family": model.family,
        "device": device.to_string(),
        "layout": parallel.to_string(),
        "ranks": parallel.ranks(),
        "max_pixels": max_pixels,
        "defaults": {
            "size": model.defaults.size.to_string(),
            "num_inference_steps": model.defaults.steps,
            model.guidance.field(): model.defaults.guidance_scale,
            "negative_prompt": model.defaults.negative_prompt,
        },
    })
}
