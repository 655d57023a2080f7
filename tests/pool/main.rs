//! End-to-end tests of the scheduler, the store and the commands. They run the real binary, with
//! shell scripts as jobs.

mod anonymity;
mod blocking;
mod continuing;
mod control;
mod crashes;
mod damage;
mod failures;
mod gpus;
mod includes;
mod inputs;
mod live;
mod params;
mod project;
mod proxies;
mod report;
mod results;
mod screens;
mod searches;
mod storage;
mod sweeping;
mod trials;
mod upkeep;
mod wandb;
mod wandb_errors;
mod wandb_server;
mod wandb_settings;
