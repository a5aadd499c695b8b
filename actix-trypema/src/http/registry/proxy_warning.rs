use std::{
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use actix_web::{
    dev::ServiceRequest,
    http::header::{FORWARDED, HeaderName, X_FORWARDED_FOR},
};

use crate::http::extract::is_private;

static FORWARDING: [HeaderName; 3] =
    [X_FORWARDED_FOR, FORWARDED, HeaderName::from_static("x-real-ip")];

/// Notices an app behind a proxy that it does not know of, where all clients share one budget.
pub(super) struct ProxyWarning {
    armed: AtomicBool,
}

impl ProxyWarning {
    pub fn new(armed: bool) -> Self {
        Self { armed: AtomicBool::new(armed) }
    }

    #[inline]
    pub fn watch(&self, request: &ServiceRequest) {
        if self.armed.load(Relaxed)
            && let Some(peer) = &request.head().peer_addr
            && is_private(peer.ip().to_canonical())
        {
            self.inspect(request, peer.ip().to_canonical());
        }
    }

    #[inline(never)]
    fn inspect(&self, request: &ServiceRequest, peer: IpAddr) {
        let forwards = FORWARDING.iter().any(|name| request.headers().contains_key(name));
        if forwards && self.armed.swap(false, Relaxed) {
            tracing::warn!(
                "{peer} forwards requests for others, but no proxy is trusted, so all of its \
                 clients share one rate limit; if it is your proxy, build the `Registry` with \
                 `.client_ip(RealIp::xff(TrustedProxies::new([\"{peer}\"])?))`"
            );
        }
    }
}
