//! The pool, the store and the commands, tested through the real binary on shell scripts.

mod anonymity;
mod continuing;
mod control;
mod crashes;
mod gpus;
mod includes;
mod live;
mod project;
mod proxies;
mod report;
mod results;
mod searches;
mod storage;
mod sweeping;
mod truth;
mod upkeep;
mod values;
mod wandb;
mod wandb_errors;
mod wandb_server;
mod wandb_settings;
