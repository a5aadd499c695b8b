//! The requests of one row.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use actix_http::Request;
use actix_web::{
    dev::{Service, ServiceResponse},
    test::TestRequest,
};
use futures_util::{StreamExt, stream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Key {
    Ipv4,
    Ipv6,
    Header,
    /// An IPv4 client behind a trusted proxy.
    Forwarded,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Local,
    Redis,
    Hybrid,
    /// Three primaries.
    Cluster,
    /// A paused Redis, behind an open breaker.
    Stalled,
    Postgres,
    Sqlite,
}

/// What our limiters are told. Peers have one window, and headers only for `Remaining`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Options {
    HeadersOff,
    Default,
    Remaining,
    /// A limit of 1, which is spent.
    Refused,
    /// Three windows and a block.
    Windows,
    /// The limit and the cost come from the request.
    Computed,
    Failures,
    Reserve,
    Concurrent,
    /// That many limiters, each with a namespace of its own. actix-governor's cannot be nested, so it has one.
    Stack(usize),
    /// A window of a second, so that each of a client's requests starts a bucket.
    Brief,
    /// A token bucket, as actix-governor has.
    Bucket,
    /// A whole `Limit` comes with each request.
    Plan,
    /// With `max_delay`, though no request has to wait.
    Queue,
    /// A calendar month.
    Month,
    /// A month of 0, and credit that pays for each request.
    Credit,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub key: Key,
    pub store: Store,
    pub options: Options,
    pub clients: u32,
    /// Whether the nth client has 1/n of the first one's traffic, or all the same.
    pub is_zipf: bool,
    pub threads: usize,
    pub in_flight: usize,
    /// How many ranges are banned. No client is in one.
    pub bans: u32,
    /// How many more namespaces and registries the app has.
    pub others: u32,
    /// Whether clients come in bursts, with pauses of 100 to 300 ms.
    pub has_pauses: bool,
    /// Whether the route, with its one limiter, is in two scopes that requests take by turns.
    pub has_two_scopes: bool,
    /// Whether the registry has an `on_charge` that does nothing.
    pub has_hook: bool,
}

pub const PROXY: &str = "10.0.0.1";

impl Load {
    pub const PLAIN: Self = Self {
        key: Key::Ipv4,
        store: Store::Local,
        options: Options::HeadersOff,
        clients: 1,
        is_zipf: false,
        threads: 1,
        in_flight: 1,
        bans: 0,
        others: 0,
        has_pauses: false,
        has_two_scopes: false,
        has_hook: false,
    };

    /// The client of the `turn`th request. Spread evenly, each comes once a cycle.
    pub fn client(&self, turn: u64) -> u32 {
        let clients = u64::from(self.clients);
        let draw = || fastrand::Rng::with_seed(turn).f64();
        let rank = if self.is_zipf { ((clients + 1) as f64).powf(draw()) as u64 - 1 } else { turn };
        (rank * 7919 % clients) as u32
    }

    pub fn address(&self, client: u32) -> IpAddr {
        match self.key {
            Key::Ipv4 | Key::Header | Key::Forwarded => Ipv4Addr::from(0xCB00_7107 + client).into(),
            // A /56 each, which is what actix-governor counts by.
            Key::Ipv6 => {
                Ipv6Addr::from(0x2001_0db8_8500 << 80 | u128::from(client) << 72 | 7).into()
            }
        }
    }

    /// The inverse of [`address`](Self::address), for IPv4.
    pub fn client_at(&self, address: IpAddr) -> usize {
        match address {
            IpAddr::V4(address) => address.to_bits().saturating_sub(0xCB00_7107) as usize,
            IpAddr::V6(_) => 0,
        }
    }

    pub fn token(client: u32) -> String {
        format!("key-{client:028}")
    }

    pub fn request(&self, turn: u64) -> Request {
        let client = self.client(turn);
        let mut request = TestRequest::get().peer_addr(SocketAddr::new(self.address(client), 4000));
        if self.has_two_scopes {
            request = request.uri(["/a/", "/b/"][turn as usize % 2]);
        }
        match self.key {
            Key::Header => request.insert_header(("x-api-key", Self::token(client))).to_request(),
            Key::Forwarded => (request.peer_addr(SocketAddr::new(PROXY.parse().unwrap(), 4000)))
                .insert_header(("x-forwarded-for", self.address(client).to_string()))
                .to_request(),
            _ => request.to_request(),
        }
    }

    /// Sends the requests, `in_flight` at a time, and returns how many were refused.
    pub async fn send<S>(&self, app: &S, requests: impl IntoIterator<Item = Request>) -> u64
    where
        S: Service<Request, Response = ServiceResponse, Error = actix_web::Error>,
    {
        let refused = async |request| match app.call(request).await.unwrap().status().as_u16() {
            200 => 0,
            429 => 1,
            status => panic!("status {status}"),
        };
        if self.in_flight > 1 {
            let calls = stream::iter(requests).map(refused).buffer_unordered(self.in_flight);
            return calls.fold(0, async |sum, one| sum + one).await;
        }
        let mut sum = 0;
        for request in requests {
            sum += refused(request).await;
        }
        sum
    }
}
