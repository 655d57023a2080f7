//! Runs slow work for the coordinator on another thread.

use std::sync::mpsc;
use std::{future, thread};

use anyhow::Context as _;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

/// A thread that answers one request at a time. The thread is never joined, so work that hangs
/// cannot keep the process from exiting.
pub struct BackgroundWorker<Request, Response> {
    requests: mpsc::Sender<Request>,
    responses: UnboundedReceiver<Response>,
    is_busy: bool,
}

impl<Request: Send + 'static, Response: Send + 'static> BackgroundWorker<Request, Response> {
    /// Starts a thread that calls `answer` for each request, until the worker is dropped.
    pub fn spawn(mut answer: impl FnMut(Request) -> Response + Send + 'static) -> Self {
        let (requests, request_receiver) = mpsc::channel();
        let (response_sender, responses) = unbounded_channel();
        thread::spawn(move || {
            for request in request_receiver {
                let _ = response_sender.send(answer(request));
            }
        });
        Self {
            requests,
            responses,
            is_busy: false,
        }
    }

    /// Whether the response to the last request has yet to be received.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Starts on a request. The worker must not be busy.
    pub fn send(&mut self, request: Request) {
        self.is_busy = true;
        // If the thread has panicked, `recv` reports that.
        let _ = self.requests.send(request);
    }

    /// Waits for the response, and for ever if there is no request. Cancel-safe.
    pub async fn recv(&mut self) -> anyhow::Result<Response> {
        if !self.is_busy {
            future::pending::<()>().await;
        }
        let response = self.responses.recv().await;
        self.is_busy = false;
        response.context("a thread of the coordinator has panicked")
    }
}
