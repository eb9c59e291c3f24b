//! Keeps one service up or down, as it was last told to.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::service::{self, LaunchContext, RunningService};
use crate::{Error, Result, Service, wait};

const INITIAL_RESTART_PAUSE: Duration = Duration::from_millis(250);
const MAX_RESTART_PAUSE: Duration = Duration::from_secs(30);

enum State {
    Up(RunningService),
    /// The service is meant to be up, but its last restart failed.
    Crashed,
    /// The service has not been started yet, or was brought down on purpose.
    Down,
}

pub(crate) struct ServiceSupervisor {
    service: Service,
    context: Arc<LaunchContext>,
    /// The lock is held through a whole start or stop, so that two servers never share the data.
    state: Mutex<State>,
}

impl ServiceSupervisor {
    pub(crate) fn new(service: Service, context: Arc<LaunchContext>) -> Self {
        Self {
            service,
            context,
            state: Mutex::new(State::Down),
        }
    }

    pub(crate) fn ensure_up(&self) -> Result<()> {
        let mut state = self.state.lock();
        match &*state {
            _ if self.context.is_stopping() => Err(Error::Stopped),
            State::Up(running) if !running.has_crashed() => Ok(()),
            State::Up(_) | State::Crashed => self.restart(&mut state),
            State::Down => service::start(self.service, &self.context)
                .map(|running| *state = State::Up(running)),
        }
    }

    pub(crate) fn bring_down(&self, how: impl FnOnce(RunningService)) {
        let mut state = self.state.lock();
        if let State::Up(running) = mem::replace(&mut *state, State::Down) {
            how(running);
        }
    }

    /// Restarts the service after each crash, and returns when the services are stopping.
    pub(crate) fn run_restart_loop(&self) {
        let mut pause = INITIAL_RESTART_PAUSE;
        while !wait::until(pause, || self.context.is_stopping()) {
            pause = match self.restart_if_crashed() {
                Ok(()) | Err(Error::Stopped) => INITIAL_RESTART_PAUSE,
                Err(error) => {
                    tracing::error!(service = %self.service, %error, "could not restart a service");
                    MAX_RESTART_PAUSE.min(pause * 2)
                }
            };
        }
    }

    fn restart_if_crashed(&self) -> Result<()> {
        let mut state = self.state.lock();
        match &*state {
            State::Down => Ok(()),
            State::Up(running) if !running.has_crashed() => Ok(()),
            State::Up(_) | State::Crashed => {
                tracing::warn!(service = %self.service, "a service has crashed; restarting it");
                self.restart(&mut state)
            }
        }
    }

    fn restart(&self, state: &mut State) -> Result<()> {
        // Dropping the old state first kills what is left of the old process tree.
        *state = State::Crashed;
        *state = State::Up(service::start(self.service, &self.context)?);
        Ok(())
    }
}
