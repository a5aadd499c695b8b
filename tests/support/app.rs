use std::{net::SocketAddr, rc::Rc, time::Duration};

use actix_http::Request;
use actix_trypema::{Local, Registry, RejectionInfo, TrypemaLimiter};
use actix_web::{
    App, Error, HttpResponse,
    body::{MessageBody, to_bytes},
    dev::{HttpServiceFactory, Service, ServiceFactory, ServiceRequest, ServiceResponse},
    http::header::HeaderMap,
    test::{self, TestRequest},
    web,
};
use futures_util::future::{LocalBoxFuture, join_all};

/// A real actix app, called without a socket.
pub struct TestApp(Box<dyn Fn(Request) -> LocalBoxFuture<'static, HttpResponse>>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    pub rejection: Option<RejectionInfo>,
    pub has_error: bool,
}

impl TestApp {
    pub async fn new<T, B>(app: App<T>) -> Self
    where
        T: ServiceFactory<
                ServiceRequest,
                Config = (),
                Response = ServiceResponse<B>,
                Error = Error,
                InitError = (),
            > + 'static,
        B: MessageBody + 'static,
    {
        let service = Rc::new(test::init_service(app).await);
        Self(Box::new(move |request| {
            let service = Rc::clone(&service);
            Box::pin(async move {
                match service.call(request).await {
                    Ok(response) => response.into_parts().1.map_into_boxed_body(),
                    Err(error) => error.error_response(),
                }
            })
        }))
    }

    /// Handlers under `registry`.
    pub async fn with(registry: &Registry, services: impl HttpServiceFactory + 'static) -> Self {
        Self::new(App::new().app_data(registry.clone()).service(services)).await
    }

    /// Handlers with counts of their own.
    pub async fn fresh(services: impl HttpServiceFactory + 'static) -> Self {
        let registry = Registry::builder().backend("default", Local::default()).build().unwrap();
        Self::with(&registry, services).await
    }

    /// An app that answers 200 to whatever `limiter` lets through.
    pub async fn behind(limiter: &TrypemaLimiter) -> Self {
        Self::new(App::new().wrap(limiter.clone()).default_service(web::to(HttpResponse::Ok))).await
    }

    pub async fn send(&self, request: TestRequest) -> Reply {
        Reply::read(self.open(request).await).await
    }

    /// The response, with its body still to be read or dropped.
    pub async fn open(&self, request: TestRequest) -> HttpResponse {
        self.0(request.to_request()).await
    }

    pub async fn send_raw(&self, request: Request) -> Reply {
        Reply::read(self.0(request).await).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(get(path)).await
    }

    pub async fn statuses(&self, path: &str, requests: usize) -> Vec<u16> {
        let mut statuses = Vec::new();
        for _ in 0..requests {
            statuses.push(self.get(path).await.status);
        }
        statuses
    }

    /// How many of `requests`, sent one after another, are admitted. The rest must get 429.
    pub async fn admitted(&self, path: &str, requests: usize) -> usize {
        let statuses = self.statuses(path, requests).await;
        assert!(statuses.iter().all(|status| matches!(status, 200 | 429)), "{statuses:?}");
        statuses.iter().filter(|&&status| status == 200).count()
    }

    pub async fn at_once(&self, path: &str, requests: usize) -> Vec<u16> {
        join_all((0..requests).map(|_| async { self.get(path).await.status })).await
    }
}

impl Reply {
    async fn read(response: HttpResponse) -> Self {
        let rejection = response.extensions().get().cloned();
        let (status, has_error) = (response.status().as_u16(), response.error().is_some());
        let headers = response.headers().clone();
        let body = to_bytes(response.into_body()).await.unwrap();
        Self { status, headers, body: String::from_utf8_lossy(&body).into(), rejection, has_error }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut values = self.headers.get_all(name);
        assert!(values.len() <= 1, "{name} was sent {} times", values.len());
        values.next().map(|value| value.to_str().unwrap())
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.header(name).map(|value| value.parse().unwrap())
    }

    pub fn limit(&self) -> Option<u64> {
        self.number("x-ratelimit-limit")
    }

    pub fn retry_after(&self) -> Option<u64> {
        self.number("retry-after")
    }

    /// The names of all headers that a limiter might write, sorted.
    pub fn limiter_headers(&self) -> Vec<&str> {
        let names = self.headers.keys().map(|name| name.as_str());
        let mut names: Vec<_> =
            names.filter(|name| name.contains("ratelimit") || *name == "retry-after").collect();
        names.sort_unstable();
        names
    }
}

/// A request from 203.0.113.7.
pub fn get(path: &str) -> TestRequest {
    from("203.0.113.7", path)
}

pub fn from(peer: &str, path: &str) -> TestRequest {
    TestRequest::get().uri(path).peer_addr(SocketAddr::new(peer.parse().unwrap(), 4000))
}

/// A number that a test sent in a header, for `rate_fn` and `cost_fn`.
pub fn header_number(request: &ServiceRequest, name: &str) -> Option<u64> {
    request.headers().get(name).map(|value| value.to_str().unwrap().parse().unwrap())
}

pub async fn sleep_ms(milliseconds: u64) {
    actix_web::rt::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Waits until `condition` holds, and fails if it does not within that many seconds.
pub async fn within(seconds: u64, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(seconds);
    while !condition().await {
        assert!(std::time::Instant::now() < deadline, "not within {seconds} s: {what}");
        sleep_ms(10).await;
    }
}

/// An address of its own for each number.
pub fn address(client: u32) -> String {
    std::net::Ipv4Addr::from(0xC612_0000 + client).to_string()
}

/// What a client has used in its shortest window.
pub async fn used(client: &actix_trypema::Client) -> u64 {
    client.usage().await.unwrap().windows[0].used
}
