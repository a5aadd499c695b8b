//! What `key = ip` means in a registry that was not told.

use std::{
    net::IpAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use actix_web::{
    dev::ServiceRequest,
    http::header::{FORWARDED, HeaderName, X_FORWARDED_FOR},
};

use crate::{
    key::Key,
    policy::extract::{KeyError, KeyExtractor, PeerIp, is_private},
};

static FORWARDING: [HeaderName; 3] =
    [X_FORWARDED_FOR, FORWARDED, HeaderName::from_static("x-real-ip")];

/// The peer. It notices an app behind a proxy that it does not know of, where all clients share one
/// budget.
#[derive(Default)]
pub(super) struct WatchedPeer {
    peer: PeerIp,
    has_warned: AtomicBool,
}

impl WatchedPeer {
    #[inline(never)]
    fn warn_if_forwarded(&self, peer: IpAddr, request: &ServiceRequest) {
        if is_forwarded(request) && !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "{peer} forwards requests for others, but no proxy is trusted, so all of its \
                 clients share one rate limit; if it is your proxy, build the `Registry` with \
                 `.client_ip(RealIp::xff(TrustedProxies::new([\"{peer}\"])?))`"
            );
        }
    }
}

impl KeyExtractor for WatchedPeer {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        if let Some(peer) = &request.head().peer_addr
            && let peer = peer.ip().to_canonical()
            && is_private(peer)
            && !self.has_warned.load(Relaxed)
        {
            self.warn_if_forwarded(peer, request);
        }
        self.peer.extract(request)
    }

    fn parse<'t>(&self, text: &'t str) -> Option<Key<'t>> {
        self.peer.parse(text)
    }

    fn describe(&self) -> String {
        self.peer.describe()
    }
}

/// The peer, unless it forwards for another. Otherwise, allowing a private range would let everyone
/// behind an unknown proxy in it through.
pub(super) struct DirectPeer;

impl KeyExtractor for DirectPeer {
    fn extract<'r>(&self, request: &'r ServiceRequest) -> Result<Key<'r>, KeyError> {
        if is_forwarded(request) {
            Err(KeyError::NoPeerAddress)
        } else {
            PeerIp::default().extract(request)
        }
    }
}

#[inline(never)]
fn is_forwarded(request: &ServiceRequest) -> bool {
    FORWARDING.iter().any(|name| request.headers().contains_key(name))
}
