//! The key of a client on one route: `GET /items/{id}|203.0.113.7`.

use actix_web::dev::ServiceRequest;

use crate::key::Key;

const UNMATCHED: &str = "*";
const METHODS: [&str; 9] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "CONNECT", "TRACE"];

#[inline(never)]
pub fn key(request: &ServiceRequest, client: &Key<'_>) -> Key<'static> {
    // The router matches the path once it is decoded, so `/%69tems` is `/items`.
    let pattern = request.resource_map().match_pattern(request.match_info().as_str());
    // A client could invent a method for each request.
    let method = METHODS.into_iter().find(|it| *it == request.method().as_str());
    let route = method
        .zip(pattern)
        .map(|(method, pattern)| format!("{method} {}", pattern.replace('|', "%7C")));
    join(route.as_deref().unwrap_or(UNMATCHED), client)
}

pub fn join(route: &str, client: &Key<'_>) -> Key<'static> {
    format!("{route}|{client}").into()
}

/// The route and the client.
pub fn split(text: &str) -> Option<(&str, &str)> {
    let is_route = |route: &str| {
        route == UNMATCHED || route.split_once(' ').is_some_and(|(it, _)| METHODS.contains(&it))
    };
    text.split_once('|').filter(|(route, _)| is_route(route))
}
