-- Extends the leases on a call's guards. Runs after guards.lua.
hold_guards()
