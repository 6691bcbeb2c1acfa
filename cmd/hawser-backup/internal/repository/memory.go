package repository

// MemoryGoal is the limit with which the garbage collector keeps the program near 200 MiB.
const MemoryGoal = 150 << 20
