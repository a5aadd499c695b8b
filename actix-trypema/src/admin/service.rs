//! Who may use the page, and which view or action a request is for.
//!
//! It is all one path, with relative links, so it works under any prefix and behind a proxy that
//! rewrites paths.

use std::rc::Rc;

use actix_web::{
    FromRequest, HttpRequest, HttpResponse, HttpResponseBuilder,
    dev::HttpServiceFactory,
    http::{
        Method, StatusCode,
        header::{self, ContentType},
    },
    web,
};

use super::{
    actions, client,
    done::Done,
    form::{Fields, Form},
    layout, namespace, overview,
};
use crate::Registry;

impl Registry {
    /// A page at `path` from which operators see who is limited, manage clients, publish limits and ban
    /// addresses. A request for which `guard` returns `false` gets 403. Do not go by its peer's address:
    /// behind a proxy, every visitor has the proxy's.
    ///
    /// Needs the feature `admin`.
    ///
    /// ```
    /// use actix_trypema::Registry;
    /// use actix_web::{App, HttpMessage, HttpRequest};
    ///
    /// /// What your own sign-in puts in the request's extensions.
    /// struct Operator;
    ///
    /// let is_operator = |request: &HttpRequest| request.extensions().contains::<Operator>();
    /// let app = App::new().service(Registry::default().admin("/limits", is_operator));
    /// ```
    pub fn admin<F>(&self, path: &str, guard: F) -> impl HttpServiceFactory + use<F>
    where
        F: Fn(&HttpRequest) -> bool + 'static,
    {
        let state = Rc::new((self.clone(), guard));
        let handler = move |request: HttpRequest, body: web::Payload| {
            let state = Rc::clone(&state);
            async move {
                let (registry, guard) = &*state;
                if guard(&request) {
                    serve(registry, &request, body).await
                } else {
                    plain(StatusCode::FORBIDDEN, "Forbidden")
                }
            }
        };
        web::scope(path.trim_end_matches('/')).default_service(web::to(handler))
    }
}

async fn serve(registry: &Registry, request: &HttpRequest, body: web::Payload) -> HttpResponse {
    if !matches!(request.match_info().unprocessed(), "" | "/") {
        return plain(StatusCode::NOT_FOUND, "Not found");
    }
    let done = Done::of(request).filter(|_| request.method() == Method::GET);
    let has_notice = done.is_some();
    let form = match *request.method() {
        Method::GET | Method::HEAD => {
            let query = web::Query::<Fields>::from_query(request.query_string());
            let mut form = Form::new(query.map(web::Query::into_inner).unwrap_or_default());
            form.done = done.unwrap_or_default();
            form
        }
        Method::POST if !is_from_this_origin(request) => {
            return plain(StatusCode::FORBIDDEN, "A change must come from the page itself");
        }
        Method::POST => {
            let fields = web::Form::<Fields>::from_request(request, &mut body.into_inner()).await;
            let Ok(mut form) = fields.map(|fields| Form::new(fields.into_inner())) else {
                return plain(StatusCode::BAD_REQUEST, "The form is malformed or too large");
            };
            match actions::carry_out(registry, request, &form).await {
                // Reloading the next page then repeats nothing.
                Ok((query, done)) => {
                    let location = (header::LOCATION, format!("?{query}"));
                    return guarded(StatusCode::SEE_OTHER, "'none'")
                        .insert_header(location)
                        .insert_header((header::SET_COOKIE, done.cookie()))
                        .finish();
                }
                Err(mistake) => form.mistake = Some(mistake),
            }
            form
        }
        _ => {
            let mut response = guarded(StatusCode::METHOD_NOT_ALLOWED, "'none'");
            return response.insert_header((header::ALLOW, "GET, HEAD, POST")).finish();
        }
    };
    let (title, content) = if !form.get("client").is_empty() {
        ("Client", client::render(registry, &form).await)
    } else if !form.get("namespace").is_empty() && matches!(form.get("action"), "" | "publish") {
        ("Namespace", namespace::render(registry, &form).await)
    } else {
        ("Rate limits", overview::render(registry, &form).await)
    };
    let status = form.mistake.as_ref().map_or(StatusCode::OK, |mistake| mistake.status);
    let nonce = format!("{:032x}", rand::random::<u128>());
    let mut response = guarded(status, &format!("'nonce-{nonce}'"));
    if has_notice {
        response.insert_header((header::SET_COOKIE, Done::deletion()));
    }
    response
        .insert_header(ContentType::html())
        .body(layout::page(title, &nonce, &form, &content).into_string())
}

/// Browsers send these headers with every form, and no page can set them.
fn is_from_this_origin(request: &HttpRequest) -> bool {
    let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or_default());
    // A browser sends this one only over HTTPS and to its own machine.
    if let Some(site) = header("sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = header("origin").and_then(|origin| origin.split_once("://"));
    origin.is_some_and(|(_, host)| host.eq_ignore_ascii_case(request.connection_info().host()))
}

/// A response that cannot be framed or cached, and loads nothing.
fn guarded(status: StatusCode, style_source: &str) -> HttpResponseBuilder {
    let policy = format!(
        "default-src 'none'; style-src {style_source}; img-src data:; form-action 'self'; \
         base-uri 'none'; frame-ancestors 'none'"
    );
    let mut response = HttpResponse::build(status);
    response
        .insert_header((header::CONTENT_SECURITY_POLICY, policy))
        .insert_header((header::X_FRAME_OPTIONS, "DENY"))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        // Under `no-referrer`, the page's own forms would send `origin: null`.
        .insert_header((header::REFERRER_POLICY, "same-origin"))
        .insert_header((header::CACHE_CONTROL, "no-store"));
    response
}

fn plain(status: StatusCode, text: &'static str) -> HttpResponse {
    guarded(status, "'none'").insert_header(ContentType::plaintext()).body(text)
}
