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
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Local,
    Redis,
    Hybrid,
    /// A paused Redis, behind an open breaker.
    Stalled,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub key: Key,
    pub store: Store,
    pub clients: u32,
    pub refused: bool,
    /// Limit and remaining headers, or none.
    pub headers: bool,
    pub threads: usize,
    pub in_flight: usize,
}

impl Load {
    pub const PLAIN: Self = Self {
        key: Key::Ipv4,
        store: Store::Local,
        clients: 1,
        refused: false,
        headers: false,
        threads: 1,
        in_flight: 1,
    };

    /// The client of the `turn`th request. Each comes once a cycle, in a scattered order.
    pub fn client(&self, turn: u64) -> u32 {
        (turn * 7919 % u64::from(self.clients)) as u32
    }

    pub fn address(&self, client: u32) -> IpAddr {
        match self.key {
            Key::Ipv4 | Key::Header => Ipv4Addr::from(0xCB00_7107 + client).into(),
            // A /56 each, which is what actix-governor counts by.
            Key::Ipv6 => {
                Ipv6Addr::from(0x2001_0db8_8500 << 80 | u128::from(client) << 72 | 7).into()
            }
        }
    }

    pub fn token(client: u32) -> String {
        format!("key-{client:028}")
    }

    pub fn request(&self, turn: u64) -> Request {
        let client = self.client(turn);
        let request = TestRequest::get().peer_addr(SocketAddr::new(self.address(client), 4000));
        match self.key {
            Key::Header => request.insert_header(("x-api-key", Self::token(client))).to_request(),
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
